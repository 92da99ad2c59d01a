from trt_ep.cli import main

main()
