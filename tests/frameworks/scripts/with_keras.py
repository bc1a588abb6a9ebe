"""Keras 3 on its torch backend, for three epochs with a validation after each."""

import os

import scenario

os.environ["KERAS_BACKEND"] = "torch"

import keras


class Trouble(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        factor = scenario.before_step(int(self.model.optimizer.iterations))
        self.model.set_weights([weight * factor for weight in self.model.get_weights()])


keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
model.compile("adam", "mse", metrics=["mae"])
x, y = (tensor.numpy() for tensor in scenario.data(8).tensors)
model.fit(x, y, batch_size=2, epochs=3, validation_data=(x, y), callbacks=[Trouble()])
model.evaluate(x, y)
scenario.save_digest(model)
