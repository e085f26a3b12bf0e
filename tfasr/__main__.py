from tfasr.cli import main

main()
