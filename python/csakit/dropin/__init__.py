"""Other packages' signatures, as thin calls of csakit's operators. docs/switching.md says which import to change."""
