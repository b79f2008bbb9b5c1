package calc

import "testing"

func TestAdds(t *testing.T)  {}
func TestFails(t *testing.T) { t.Fatal("\x1b[31m<red> ]]> \x00") }
func TestSkips(t *testing.T) { t.Skip("later") }

func TestTable(t *testing.T) {
	t.Run("é <&> #1", func(t *testing.T) {})
	t.Run("skips", func(t *testing.T) { t.Skip("later") })
}

func TestParent(t *testing.T) {
	t.Run("passes", func(t *testing.T) {})
	t.Run("fails", func(t *testing.T) { t.Fail() })
}
