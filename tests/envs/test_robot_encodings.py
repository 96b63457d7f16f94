import pytest
from toy_robots import wheel

from curvrl.envs.robots.files.reading import read_robot
from curvrl.errors import UserError


def saved(folder, joint, declared, encoding):
    path = wheel(folder)
    text = path.read_text("utf-8").replace('"spin"', f'"{joint}"')
    path.write_text(text.replace("?>", f' encoding="{declared}"?>') if declared else text, encoding)
    return path


@pytest.mark.parametrize(
    ("joint", "declared", "encoding"),
    [
        ("関節", "Shift_JIS", "shift-jis"),
        ("łokieć", "ISO-8859-2", "iso-8859-2"),
        ("関節", "utf-16", "utf-8"),
        ("関節", "ISO-8859-1", "utf-8-sig"),
        ("Tromsø", "UTF-8", "cp1252"),
        ("Tromsø", None, "cp1252"),
    ],
)
def test_names_are_read_in_the_files_encoding(tmp_path, joint, declared, encoding):
    assert joint in read_robot(saved(tmp_path, joint, declared, encoding)).joints


@pytest.mark.parametrize(("declared", "encoding"), [("klingon", "utf-8"), ("ascii", "utf-8"), (None, "utf-16-le")])
def test_a_file_that_cannot_be_decoded_is_refused(tmp_path, declared, encoding):
    with pytest.raises(UserError, match="Save it in UTF-8"):
        read_robot(saved(tmp_path, "Tromsø", declared, encoding))
