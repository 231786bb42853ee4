/* What libbagjit_onnx.so, the operators for ONNX Runtime, offers besides them. */
#ifndef BAGJIT_ONNX_H
#define BAGJIT_ONNX_H

#include "bagjit/version.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Gives `update`, a delta or a whole model, to every session whose nodes name the model file at
 * `path`. Any thread may call it while they run. Returns NULL, or the reason for a refusal, which
 * lasts until this thread's next call. */
BAGJIT_API const char* bagjit_onnx_update(const char* path, const char* update);

#ifdef __cplusplus
}
#endif

#endif
