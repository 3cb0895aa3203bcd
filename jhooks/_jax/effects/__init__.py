"""Operations that must run once for each call of a module, under every transform."""
