import pytest

from producers.chat.messages import normal_message


@pytest.mark.parametrize(("typed", "role"), [("User", "user"), (" system ", "system"), ("Narrator", "Narrator")])
def test_a_standard_role_is_known_however_it_was_typed(typed, role):
    assert normal_message({"role": typed, "content": " Hi "}) == {"role": role, "content": " Hi "}
