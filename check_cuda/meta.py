"""The script's runtime on meta tensors, which have shapes and no values. It works with any build of torch."""

import numpy as np
import torch
from torch import Tensor

import train_gpt as tg

META = torch.device("meta")


class MetaRuntime(tg.Runtime):
    """It takes the GPU's path, without the calls that need CUDA. A subclass says what the GPU is, in `describe`."""

    def __init__(self, run: tg.RunSettings) -> None:
        super().__init__(run, META)

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(META)

    def synchronize(self) -> None:
        pass
