// The whole C++ API.
#pragma once

#include "bagjit/backward.hpp"
#include "bagjit/convert.hpp"
#include "bagjit/error.hpp"
#include "bagjit/execution.hpp"
#include "bagjit/forward.hpp"
#include "bagjit/ids.hpp"
#include "bagjit/lookups.hpp"
#include "bagjit/model.hpp"
#include "bagjit/norm.hpp"
#include "bagjit/prepared.hpp"
#include "bagjit/prepared_training.hpp"
#include "bagjit/runtime.hpp"
#include "bagjit/scores.hpp"
#include "bagjit/train.hpp"
#include "bagjit/version.h"
#include "bagjit/views.hpp"
