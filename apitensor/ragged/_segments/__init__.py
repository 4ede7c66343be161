"""Operations along each sequence, and on whole sequences, for the methods of `Ragged`."""
