"""Plain NumPy answers, straight from the IR's definitions. It shares no code with the compiler."""

import functools

import numpy as np

from squnitary.circuit import Hadamard, Input, Kronecker


def amplitude(circuit, weights, x):
    """ψ for each row of x."""
    x = np.asarray(x, float)
    values = []
    for index, layer in enumerate(circuit.layers):
        inputs = [values[i] for i in layer.inputs]
        if isinstance(layer, Input):
            value = circuit.bases[layer.variable].functions(x[:, layer.variable])
        elif isinstance(layer, Hadamard):
            value = np.prod(inputs, axis=0)
        elif isinstance(layer, Kronecker):
            value = functools.reduce(
                lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(x), -1), inputs
            )
        else:
            value = np.concatenate(inputs, axis=1)
        values.append(value @ np.asarray(weights[index], complex).T if index in weights else value)
    return values[-1][:, 0]


def states(circuit):
    """Every row of a circuit over discrete variables, in row-major order."""
    return np.indices([basis.states for basis in circuit.bases]).reshape(len(circuit.bases), -1).T


def dense(circuit, weights):
    """ψ as a tensor with one axis per discrete variable."""
    return amplitude(circuit, weights, states(circuit)).reshape([b.states for b in circuit.bases])


def joint(model):
    """p as a tensor, for a model or a mixture. Only free weights are normalised by their sum."""
    if hasattr(model, "components"):
        shares = np.asarray(model.probabilities)
        return sum(share * joint(c) for share, c in zip(shares, model.components, strict=True))
    p = np.abs(dense(model.circuit, model.layer_weights())) ** 2
    return p if model.unitary else p / p.sum()


def restrict(p, row, observed):
    """p, with zeros wherever it disagrees with the observed values of one row."""
    keep = np.zeros(p.shape, bool)
    keep[tuple(int(v) if o else slice(None) for v, o in zip(row, observed, strict=True))] = True
    return p * keep


def marginals(p, x, observed):
    masks = np.broadcast_to(observed, np.shape(x))
    return np.array([restrict(p, row, mask).sum() for row, mask in zip(x, masks, strict=True)])


def random_weights(circuit, seed, unitary=True, real=False):
    generator = np.random.default_rng(seed)

    def draw(rows, columns):
        matrix = generator.standard_normal((rows, columns))
        if not real:
            matrix = matrix + 1j * generator.standard_normal((rows, columns))
        return np.linalg.qr(matrix.T)[0].T if unitary else matrix

    weights = {
        index: draw(*shape)
        for index, shape in circuit.weight_shapes.items()
        if not isinstance(circuit.layers[index], Input)
    }
    for basis, layers in zip(circuit.bases, circuit.input_layers, strict=True):
        ends = np.cumsum([circuit.widths[layer] for layer in layers])
        weights |= zip(layers, np.split(draw(ends[-1], basis.size), ends[:-1]), strict=True)
    return dict(sorted(weights.items()))
