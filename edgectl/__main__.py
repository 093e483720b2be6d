from edgectl.cli import main

main(prog_name="edgectl")
