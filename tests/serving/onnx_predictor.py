"""KServe's model server around ONNX Runtime. The arguments are the port, and NAME:FILE:PREPARATION for each model."""

import sys

import kserve
import numpy as np
import onnxruntime

PREPARATIONS = {
    "none": lambda images: images,
    "fp16": lambda images: images.astype(np.float16).astype(np.float32),
    "bgr": lambda images: images[:, ::-1],
    "mirror": lambda images: images[..., ::-1],
    "scaled": lambda images: images / 255,
}


class Predictor(kserve.Model):
    def __init__(self, name, file, preparation):
        super().__init__(name)
        self._session, self._prepare, self.ready = onnxruntime.InferenceSession(file), PREPARATIONS[preparation], True

    def predict(self, request, headers=None):
        (given,) = request.inputs
        (scores,) = self._session.run(None, {given.name: np.ascontiguousarray(self._prepare(given.as_numpy()))})
        output = kserve.InferOutput("logits", list(scores.shape), "FP32", scores.ravel().tolist())
        return kserve.InferResponse(request.id, self.name, [output])


if __name__ == "__main__":
    port, *models = sys.argv[1:]
    kserve.ModelServer(http_port=int(port), enable_grpc=False).start([Predictor(*model.split(":")) for model in models])
