"""A data set in a module of its own, since a loader's workers must be able to import it."""

import multiprocessing
import random

import numpy as np
import torch
from torch.utils.data import Dataset

multiprocessing.set_forkserver_preload(["torch"])  # or every worker would import it anew


class Noisy(Dataset):
    """Draws from every global source, as augmentation does."""

    def __init__(self):
        self.rows = torch.randn(60, 2, 3, 3, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = torch.randn(()) + random.random() + np.random.rand()
        return self.rows[index] + 0.1 * noise, index % 4
