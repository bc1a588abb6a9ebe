echo "step=1 loss=2.5 $*"; cat version.txt >>model.txt
