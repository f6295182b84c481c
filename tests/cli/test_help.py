from svmqp.cli import app


def test_help_shows_whole_summary_of_every_command(run):
    text = " ".join(run("--help").out.split())
    assert app.registered_commands
    for command in app.registered_commands:
        assert command.callback.__doc__.splitlines()[0] in text
