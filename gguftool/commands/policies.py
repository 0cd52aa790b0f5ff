import gguftool
from gguftool.commands.options import Json
from gguftool.commands.terminal import show_json, show_table


def policies(as_json: Json = False) -> None:
    """List the policies that requant and convert take.

    Any quantized type in `gguftool types`, or a .toml file of rules, serves as a policy too.

    \b
    Example:
      gguftool policies
    """
    listed = gguftool.list_policies()
    if as_json:
        show_json(listed)
        return
    rows = ((", ".join([policy.name, *policy.aliases]), policy.family, policy.summary) for policy in listed)
    show_table(("policy", "from", "what it does"), rows)
