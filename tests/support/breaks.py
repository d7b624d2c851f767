"""Breaking a part of the pass on purpose."""

import dataclasses


def after(owner, name, change):
    """A break that passes what a function returns through `change`."""

    def apply(monkeypatch):
        right = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: change(right(*a, **k)))

    return apply


def instead(owner, name, value):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, value)


def fields(**changes):
    return lambda made: made and dataclasses.replace(made, **changes)
