import click


@click.command()
def render() -> None:
    pass
