from graphbuilder.tools.cli import main

main()
