"""The command. It imports nothing slow before it can take Ctrl-C."""

import atexit
import gc

from bitlathe._cli.signals import exit_at_once_on_interrupt


def main() -> None:
    exit_at_once_on_interrupt()
    # At exit, Python would spend a second on searching torch's modules for garbage.
    atexit.register(gc.freeze)
    from bitlathe._cli.app import run_app

    run_app()


if __name__ == "__main__":
    main()
