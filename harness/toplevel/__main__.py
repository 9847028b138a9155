from samebits.harness.cli import main

main()
