"""Runs clang-tidy on sources, several to a translation unit. scripts/lint calls it.

    tidy.py BUILD JOBS SOURCE...

Nearly all of clang-tidy's time goes to the system's headers, so sources that share a folder and
flags are pasted into one file. They are not included, since some checks see only the main file.
If that file has a finding, its sources are checked one by one, and only those runs are reported.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

CONFIG = Path(__file__).resolve().parents[1] / ".clang-tidy"
TIDY = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", "--extra-arg=-fno-caret-diagnostics"]
# readability-duplicate-include forgets the earlier includes at a macro.
SEAM = "\n#define BAGJIT_NEXT_SOURCE\n#undef BAGJIT_NEXT_SOURCE\n"


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@contextmanager
def pasted(sources):
    """Gives the name of a file that holds the sources, and the source of each of its lines."""
    texts = {source: source.read_text() + SEAM for source in sources}
    with tempfile.NamedTemporaryFile("w", suffix=sources[0].suffix) as file:
        file.writelines(texts.values())
        file.flush()
        yield file.name, [source for source in sources for _ in range(texts[source].count("\n"))]


def clashing(sources, flags):
    """The sources that do not compile after the others, mostly for a private name that recurs."""
    with pasted(sources) as (name, owners):
        parsed = run("clang", "-fsyntax-only", "-ferror-limit=0", "-w", *flags, name)
    lines = re.findall(rf"^{re.escape(name)}:(\d+):\d+: error", parsed.stdout, re.MULTILINE)
    return sorted({owners[int(line) - 1] for line in lines})


def are_clean(sources, flags):
    with pasted(sources) as (name, _):
        return run(*TIDY, name, "--", *flags).returncode == 0


def doubtful(sources, flags):
    """The sources that were not shown to be clean together."""
    if flags is None or len(sources) < 2:
        return sources
    later = clashing(sources, flags)
    now = [source for source in sources if source not in later]
    if len(now) < 2:
        return now + doubtful(later, flags) if now else sources
    return ([] if are_clean(now, flags) else now) + doubtful(later, flags)


def grouped(build, names):
    """The sources by their flags, which are None for a source that the build does not know."""
    flags = {}
    for entry in json.loads(Path(build, "compile_commands.json").read_text()):
        source, words = Path(entry["file"]).resolve(), shlex.split(entry["command"])
        kept = (word for word in words[1 : words.index("-o")] if not re.fullmatch(r"-O\d", word))
        flags[source] = (*kept, "-iquote", str(source.parent))
    groups = defaultdict(list)
    for source in sorted(Path(name).resolve() for name in names):
        groups[flags.get(source)].append(source)
    return groups


def main(build, jobs, *names):
    groups = grouped(build, names)
    with ThreadPoolExecutor(int(jobs)) as pool:
        alone = [source for rest in pool.map(doubtful, groups.values(), groups) for source in rest]
        results = list(pool.map(lambda source: run(*TIDY, "-p", build, source), alone))
    failed = [result for result in results if result.returncode != 0]
    print(*(result.stdout for result in failed), sep="", end="")
    print(f"clang-tidy: {len(names)} sources, {len(alone)} of them alone, {len(failed)} at fault")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
