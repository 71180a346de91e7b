from epsim.cli import main

main()
