from gguftool.commands import main

main()
