"""Writes the small networks in this folder, and what TensorFlow itself answers for each.

The tests need neither this script nor TensorFlow. It was run with
`pip install tensorflow-cpu==2.19.* tf_keras==2.19.*`.
"""

import gzip
import json
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

HERE = Path(__file__).parent
SHAPE = (24, 32, 3)
PIXELS = np.random.RandomState(0).randint(0, 256, (3, *SHAPE)).astype(np.float32)


def donkey(k, bins=None):
    layers, image = k.layers, k.Input(SHAPE, name="img_in")
    x = layers.Dropout(0.2)(layers.Conv2D(4, 5, 2, activation="relu", name="conv2d_1")(image))
    x = layers.Flatten(name="flattened")(layers.Conv2D(3, 3, 2, activation="relu", name="conv2d_2")(x))
    x = layers.Dense(16, activation="relu", name="dense_1")(x)
    if bins:
        ends = [layers.Dense(n, activation="softmax", name=name)(x) for name, n in bins.items()]
    else:
        ends = [layers.Dense(1, name=f"n_outputs{n}")(x) for n in range(2)]
    return k.Model(image, ends)


def categorical(k):
    return donkey(k, {"angle_out": 15, "throttle_out": 20})


def pilotnet(k):
    layers = k.layers
    return k.Sequential(
        [
            k.Input(SHAPE),
            layers.Lambda(lambda x: x / 127.5 - 1),
            layers.Cropping2D(((5, 2), (0, 1))),
            layers.Conv2D(4, (5, 3), (2, 1), padding="same", activation="elu"),
            layers.MaxPooling2D(3, 2, padding="same"),
            layers.Conv2D(2, 3),
            layers.ELU(),
            layers.Flatten(),
            layers.Dense(6, activation="elu"),
            layers.Dense(1, activation="tanh"),
        ]
    )


def zoo(k):
    """Every other kind of layer, some of them in a model within the model."""
    layers, image = k.layers, k.Input(SHAPE)
    inner = k.Sequential(
        [
            k.Input((20, 28, 3)),
            layers.ZeroPadding2D(((0, 1), (2, 0))),
            layers.Conv2D(4, 2, 2, padding="same", use_bias=False),
            layers.BatchNormalization(),
            layers.ReLU(0.9),
            layers.DepthwiseConv2D(3, depth_multiplier=2, padding="same"),
            layers.BatchNormalization(scale=False),
            layers.LeakyReLU(0.1),
        ]
    )
    x = layers.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.1, 0.2, 0.3])(layers.Rescaling(1 / 255)(image))
    x = inner(layers.Resizing(20, 28)(x / 2.0))
    branch = layers.SeparableConv2D(8, 3, padding="same", activation="swish")(x)
    x = layers.Add()([x, layers.PReLU(shared_axes=[1, 2])(branch)])
    gate = layers.Reshape((1, 1, 8))(
        layers.Dense(8, activation="sigmoid")(layers.GlobalAveragePooling2D()(x))
    )
    x = layers.AveragePooling2D(2, padding="same")(layers.Multiply()([x, gate]))
    x = layers.Concatenate()([x, layers.Conv2D(2, 3, padding="same", dilation_rate=2)(x)])
    x = layers.BatchNormalization()(layers.Dense(5)(layers.GlobalMaxPooling2D()(x)))
    return k.Model(image, layers.Dense(2)(layers.Activation("tanh")(x)))


def with_code(k):
    lowered = k.layers.Lambda(lambda x: (open("ran", "w").close(), x)[1], output_shape=SHAPE, name="mine")
    return k.Sequential([k.Input(SHAPE), lowered, k.layers.Flatten(), k.layers.Dense(1, use_bias=False)])


def built(make, k):
    model, random = make(k), np.random.RandomState(1)
    for weight in model.weights if make is not with_code else ():
        shape = tuple(weight.shape)
        values = random.normal(0, 1.4 / np.prod(shape[:-1]) ** 0.5, shape)
        weight.assign(values if len(shape) > 1 else random.uniform(0.05, 0.5, shape))
    return model


def lite(model, pixels, quantised):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if quantised:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantised == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if quantised == "int8":  # as DonkeyCar does for a Coral
        converter.representative_dataset = lambda: ([row[None]] for row in pixels)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.uint8
    return converter.convert()


def run_lite(content, row):
    runner = tf.lite.Interpreter(model_content=content).get_signature_runner()
    ((name, entry),) = runner.get_input_details().items()
    scale, zero = entry["quantization"]
    results = runner(**{name: (np.round(row / scale + zero) if scale else row)[None].astype(entry["dtype"])})
    values = []
    for name, end in sorted(runner.get_output_details().items()):
        scale, zero = end["quantization"]
        values += ((results[name].ravel().astype(float) - zero) * (scale or 1)).tolist()
    return values


def main():
    answers = {}

    def keep(name, content, values):
        (HERE / f"{name}.gz").write_bytes(gzip.compress(content, mtime=0))
        answers[name] = values and [[round(value, 7) for value in row] for row in values]

    for version, k in ((2, tf_keras), (3, keras)):
        for make in (donkey, categorical, pilotnet, zoo, with_code):
            model, stem = built(make, k), f"{make.__name__}-{version}"
            pixels = PIXELS if make in (pilotnet, zoo) else PIXELS / 255
            values = np.hstack(tf.nest.flatten(model(pixels))).tolist() if make is not with_code else None
            for suffix in (".h5", ".keras"):
                path = Path(tempfile.mkdtemp()) / f"pilot{suffix}"
                model.save(str(path))
                keep(stem + suffix, path.read_bytes(), values)
            kinds = ["", "float16", "dynamic", "int8"] if (make, version) == (donkey, 2) else [""]
            for kind in kinds if values else ():
                content = lite(model, pixels, kind)
                keep(
                    f"{stem}{kind and '-'}{kind}.tflite", content, [run_lite(content, row) for row in pixels]
                )
    Path("ran").unlink(missing_ok=True)
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in answers.items() if values)
    (HERE / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
