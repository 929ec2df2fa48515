import sys

from edge.cli import main

main(["export", *sys.argv[1:]])
