from keras_selectaugment.cli import main

main()
