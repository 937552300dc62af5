from longrein._cli import main

main()
