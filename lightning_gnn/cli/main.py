"""`lightning-gnn COMMAND [overrides]`."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence

import yaml

from lightning_gnn import __version__
from lightning_gnn.cli import bench, datasets, doctor, exports, runs
from lightning_gnn.cli.config import compose_config
from lightning_gnn.cli.own_parts import allow_local_imports, names_code
from lightning_gnn.cli.sweep import run_sweep
from lightning_gnn.errors import InputError

COMMANDS = {
    "fit": runs.fit,
    "test": runs.test,
    "predict": exports.predict,
    "embed": exports.embed,
    "init": datasets.init,
    "build": datasets.build,
    "inspect": datasets.inspect,
    "bench": bench.bench,
    "doctor": doctor.doctor,
}
_EXAMPLES = """
examples:
  lightning-gnn fit
  lightning-gnn fit data.source=graph.yaml model=gat 'sampler.fanouts=[10,5]'
  lightning-gnn fit data.source=graph.yaml trainer.devices=2 trainer.strategy=ddp
  lightning-gnn fit data.source=graph.yaml +model._target_=mine.Net +model.width=32
  lightning-gnn fit --multirun seed=0,1,2
  lightning-gnn embed ckpt_path=outputs/RUN/checkpoints/best.ckpt
  lightning-gnn bench data.source=graph.yaml plot=timeline.png
"""


def main(argv: Sequence[str] | None = None) -> None:
    # `sys.argv` stays whole: Lightning starts the other ranks by running it again.
    args = _parser().parse_intermixed_args(argv)
    _set_up_logging()
    try:
        if args.multirun:
            sys.exit(run_sweep(args.command, args.overrides, args.config_dir))
        config = compose_config(args.overrides, args.config_dir)
        if names_code(config.values):
            allow_local_imports()
        if args.cfg:
            print(yaml.safe_dump(config.values, sort_keys=False), end="")
        else:
            COMMANDS[args.command](config)
    except Exception as error:
        mistake = _users_mistake(error)
        if mistake is None or os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"lightning-gnn: error: {mistake}")


def _users_mistake(error: Exception) -> str | None:
    if isinstance(error, InputError | OSError):
        return str(error)
    if type(error).__name__ == "MisconfigurationException" or "`val_check_interval`" in str(error):
        return str(error)
    # A spawned rank's error arrives as the text of its traceback.
    _, found, message = str(error).rpartition(f"{InputError.__module__}.InputError: ")
    return message.strip() if found else None


def _parser() -> argparse.ArgumentParser:
    commands = "".join(f"  {name:9}{run.__doc__}\n" for name, run in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="lightning-gnn",
        description="Train graph neural networks from tables.",
        epilog=f"commands:\n{commands}{_EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("overrides", nargs="*", default=[], help="Hydra overrides: key=value")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep, as in seed=0,1,2")
    parser.add_argument(
        "-c", "--cfg", nargs="?", const="job", choices=["job"], help="print the configuration"
    )
    parser.add_argument("--config-dir", help="a folder with your own config groups")
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def _set_up_logging() -> None:
    log = logging.getLogger("lightning_gnn")
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Notices between torch and Lightning, and advice that does not apply here.
    for message in ("LeafSpec", "smaller than the logging interval"):
        warnings.filterwarnings("ignore", f".*{message}")
