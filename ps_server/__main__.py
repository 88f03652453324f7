from ps_server.cli import main

main()
