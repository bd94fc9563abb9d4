from trainlane import host


def main() -> None:
    host.collect_seldom()
    from trainlane.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
