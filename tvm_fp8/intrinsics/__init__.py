"""GPU instructions and their fragment layouts, as TIRx building blocks."""
