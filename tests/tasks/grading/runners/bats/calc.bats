@test "adds" { true; }
@test "fails" { echo "ok 9 - no test"; false; }
@test "skips" { skip later; }
@test "see #12" { true; }
@test "Cursor#skip moves on" { true; }
