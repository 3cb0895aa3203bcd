import jhooks


def warm(fn, *args, **options):
    """Runs `fn` once under `eager`, so that a hook added afterwards meets a stale program."""
    run = jhooks.eager(fn, **options)
    run(*args)
    return lambda: run(*args)
