"""The command line."""

import argparse
import math
import shlex
import sys
from pathlib import Path

import seaweed

from . import machine, report, runner
from .results import Results
from .sections import CONTENDERS, SECTIONS, select


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="benches/compare",
        description="Measures stepkeep beside its peers and the floors.",
        epilog=f"Sections: {', '.join(section.name for section in SECTIONS)}. "
        f"Contenders: {', '.join(CONTENDERS)}. "
        "The name tuning stands for stepkeep's two modes, hand-rolled and the floors.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--only", default="", metavar="NAME,...", help="these sections, these contenders, or both")
    add("--rounds", type=int, metavar="N", help="how many to take the median of (default: 3)")
    add("--scale", type=float, metavar="X", help="multiplies the amount of data (default: 1)")
    add("--quick", action="store_true", help="a smoke test: --scale 0.004 --rounds 1")
    add("--folder", type=Path, metavar="DIR", help="on the disk to measure, with 30 GiB free")
    add("--out", type=Path, metavar="DIR", help="for the results (default: target/compare/results)")
    add("--report", type=Path, metavar="JSON", help="only writes the report and the chart of this")
    # These two are acted on by the shell script.
    add("--no-install", action="store_true", help="keeps the peers that are installed")
    add("--no-build", action="store_true", help="keeps the last build of stepkeep and the floors")
    return parser


def _measure(parser: argparse.ArgumentParser, arguments: argparse.Namespace, out: Path) -> Results:
    scale, rounds = (0.004, 1) if arguments.quick else (1.0, 3)
    scale = scale if arguments.scale is None else arguments.scale
    rounds = rounds if arguments.rounds is None else arguments.rounds
    if rounds < 1 or not 0 < scale < math.inf:
        parser.error("--rounds and --scale must be positive")
    try:
        sections = select(set(filter(None, arguments.only.split(","))), scale)
    except ValueError as error:
        parser.error(str(error))
    if any(section.name == "mirror" for section in sections) and seaweed.find() is None:
        print("skipping the mirror: it needs weed or micromamba on the path", file=sys.stderr)
        sections = [section for section in sections if section.name != "mirror"]
    folder = (arguments.folder or runner.HOME / "data").resolve()
    for path in (folder, out):
        path.mkdir(parents=True, exist_ok=True)
    setting = {"command": f"`{shlex.join([parser.prog, *sys.argv[1:]])}`", "rounds": str(rounds)}
    setting |= machine.describe(folder)
    print(*(f"{key}: {value}" for key, value in setting.items()), sep="\n", file=sys.stderr)
    results = Results(setting=setting, scale=scale, sections={each.name: each for each in sections})
    runner.run(results, rounds, folder, out / "results.json")
    return results


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.report:
        results, out = Results.load(arguments.report), arguments.out or arguments.report.parent
        out.mkdir(parents=True, exist_ok=True)
    else:
        out = arguments.out or runner.HOME / "results"
        results = _measure(parser, arguments, out)
    text = report.markdown(results)
    (out / "report.md").write_text(text)
    print(text)
    (out / "commits.svg").unlink(missing_ok=True)
    if "dense" in results.trials:
        # Only now, so that --help works before anything is installed.
        from . import chart

        chart.draw(results, out / "commits.svg")
    print(f"The results are in {out}.", file=sys.stderr)
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
