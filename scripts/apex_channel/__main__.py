from apex_channel.cli import main

main()
