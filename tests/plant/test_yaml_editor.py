from bumpless.plant.parsing.yaml_editor import edit_yaml
from bumpless.plant.parsing.yaml_reader import read_yaml

ORIGINAL = """\
parameters:
  gain: {value: 1,  # From the data sheet.
         fit: [0, 2]}  # K per %
  lag:
    value: 20

# The oven.
plant:
  rates:
    x: gain * u
      - x / lag

# The thermocouple.
sensors:
  y: {reads: x}
"""
EXPECTED = """\
parameters:
  gain: {value: 1.5,  # From the data sheet.
         fit: [0, 2], vary: [1, 2]}  # K per %
  lag:
    value: 20
    vary: 3%

# The oven.
plant:
  transfer: {x: u / s}

# The thermocouple.
sensors:
  y: {reads: x}
"""


def test_replacing_and_appending_entries_preserves_every_comment_and_its_position():
    assert edit_yaml(ORIGINAL, read_yaml(EXPECTED, "expected")[0]) == EXPECTED
