from glufuse.cli import main

main()
