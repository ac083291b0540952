"""The entry point: it picks the command, and turns errors into plain messages."""

import codecs
import gc
import importlib
import io
import os
import signal
import sys

from fedcrc import __version__
from fedcrc.cli.help import ACTIONS, COMMANDS, OVERVIEW
from fedcrc.errors import FedcrcError, nearest

_IN_ASCII = {"α": "alpha", "–": "-", "…": "..."}


def run(arguments: list[str]) -> int:
    """Run one command, and return its exit status."""
    name, *rest = arguments or ["--help"]
    try:
        if name in ("-h", "--help", "help"):
            print(OVERVIEW)
        elif name == "--version":
            print(f"fedcrc {__version__}")
        elif name in ("-sc", "--shell-completion"):
            importlib.import_module("fedcrc.cli.completion").complete(rest)
        elif name not in COMMANDS:
            raise FedcrcError(f"There is no command {name}. {nearest(name, COMMANDS)}")
        elif {"-h", "--help"} & set(rest) or (name in ACTIONS and not rest):
            print(COMMANDS[name])
        else:
            return _call(name, rest)
        return 0
    except FedcrcError as error:
        print(*getattr(error, "__notes__", ()), error, sep="\n", file=sys.stderr)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"{error.filename or 'Error'}: {error.strerror or error}", file=sys.stderr)
    except MemoryError:
        print("There is not enough memory. Use fewer levels or smaller cases.", file=sys.stderr)
    except KeyboardInterrupt as error:
        said = "Stopped. Whatever was scored or swept is kept for next time."
        print(*getattr(error, "__notes__", ()), said, sep="\n", file=sys.stderr)
        return 130
    return 1


def _call(name: str, words: list[str]) -> int:
    import logging  # not before, so that help shows at once

    from fedcrc.errors import door

    module = "commands"
    if name in ACTIONS:
        module, (name, *words) = name, words
        if name not in ACTIONS[module]:
            raise FedcrcError(
                f"There is no command {module} {name}. {nearest(name, ACTIONS[module])}"
            )
    logging.getLogger("matplotlib").setLevel("ERROR")  # it remarks on a read-only home
    progress = logging.getLogger("fedcrc.progress")
    progress.handlers, progress.level = [logging.StreamHandler(sys.stdout)], logging.INFO
    with door():
        return int(getattr(importlib.import_module(f"fedcrc.cli.{module}"), name)(words) or 0)


def _spelled_out(error: UnicodeError) -> tuple[str, int]:
    """For a terminal whose encoding lacks a letter."""
    assert isinstance(error, UnicodeEncodeError)
    letters = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(c) or ascii(c)[1:-1] for c in letters), error.end


def main() -> None:
    codecs.register_error("spelled_out", _spelled_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="spelled_out")
    # We use no BLAS, and starting its threads takes longer than many a command's work.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    gc.set_threshold(1_000_000)  # imports make many objects and no garbage
    status = run(sys.argv[1:])
    gc.freeze()  # nor is there any to collect on the way out
    sys.exit(status)
