"""Trains digits.onnx, the model of inference.yaml, and writes seven.bin, a sample image of a 7.

Needs `edgectl[infer]` and scikit-learn.

The data is the set of 1,797 handwritten digits that scikit-learn carries: "Optical Recognition of
Handwritten Digits", by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
MAX_PIXEL = 16  # the data set's pixels range from 0 to this


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(
        images / MAX_PIXEL, labels, random_state=1
    )
    network = MLPClassifier((96,), max_iter=1000, random_state=1).fit(train, train_labels)
    print(f"right on {network.score(test, test_labels):.1%} of {len(test)} held-out images")

    # The two layers' weights, then their biases.
    names = ("w1", "w2", "b1", "b2")
    values = zip(names, network.coefs_ + network.intercepts_, strict=True)
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["image"], ["flat"]),
            helper.make_node("Gemm", ["flat", "w1", "b1"], ["sums"]),
            helper.make_node("Relu", ["sums"], ["hidden"]),
            helper.make_node("Gemm", ["hidden", "w2", "b2"], ["logits"]),
            helper.make_node("Softmax", ["logits"], ["scores"]),
        ],
        "digits",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 1, 8, 8])],
        [helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, [1, 10])],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in values],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, HERE / "digits.onnx")
    seven = test[test_labels == 7][0]
    (HERE / "seven.bin").write_bytes((seven * 255).astype(np.uint8).tobytes())


if __name__ == "__main__":
    main()
