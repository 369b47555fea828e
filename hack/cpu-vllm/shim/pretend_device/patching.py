import functools


def wrap(owner, name):
    """Replace `owner.name` by the decorated function, which gets the original as its first argument."""

    def decorate(hook):
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args, **kwargs):
            return hook(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return decorate
