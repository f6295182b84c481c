from svmqp.cli import main

main()
