"""The command. It imports nothing slow before it can take Ctrl-C."""

from bitlathe._cli.signals import exit_at_once_on_interrupt


def main() -> None:
    exit_at_once_on_interrupt()
    from bitlathe._cli.app import run_app

    run_app()


if __name__ == "__main__":
    main()
