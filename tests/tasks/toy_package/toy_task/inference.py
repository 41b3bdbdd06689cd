from safetensors.numpy import load_file


def load_model(folder):
    weights = load_file(folder / "model.safetensors")
    return lambda x: weights["weight"].item() * x + weights["bias"].item()
