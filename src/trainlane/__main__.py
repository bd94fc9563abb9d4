from trainlane.cli.main import main

main()
