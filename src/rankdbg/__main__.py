from rankdbg.cli.main import main

main()
