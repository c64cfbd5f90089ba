"""Train a small network on scikit-learn's digits, with and without whitening a hidden layer."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from gpupca.torch import PCALayer

device = "cuda" if torch.cuda.is_available() else "cpu"
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))


def train(whitens):
    """The training loss of each epoch, and the accuracy on held-out digits."""
    torch.manual_seed(0)
    seen, held_out = random_split(digits, [0.8, 0.2])
    body, head = nn.Sequential(nn.Linear(64, 48), nn.ReLU()), nn.Linear(48, 10)
    # The features drift as the body learns, so the layer forgets a tenth at each step.
    whiten = PCALayer(48, whiten=True, eps=0.01, solve_every=4, momentum=0.1)
    model = nn.Sequential(body, whiten if whitens else nn.Identity(), head).to(device)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2), []
    for _ in range(8):
        total = 0
        for x, y in DataLoader(seen, batch_size=64, shuffle=True):
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(x) / len(seen)
        losses.append(float(total))
    x, y = held_out[:]
    return losses, (model.eval()(x.to(device)).argmax(dim=1).cpu() == y).float().mean()


(plain, plain_accuracy), (whitened, accuracy) = train(False), train(True)
print("epoch     plain  whitened")
for epoch, both in enumerate(zip(plain, whitened, strict=True), 1):
    print("{:<8} {:6.3f} {:9.3f}".format(epoch, *both))
print(f"accuracy {plain_accuracy:6.3f} {accuracy:9.3f}")
