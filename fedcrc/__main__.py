from fedcrc.cli.main import main

main()
