from csakit.cli import main

main()
