from serving_hooks.valkey import main

main()
