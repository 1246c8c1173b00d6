# Writes OUTPUT, a C file that holds the text of INPUT as the string inspect_page.
file(READ "${INPUT}" bytes HEX)
string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
file(WRITE "${OUTPUT}" "const char inspect_page[] = \"${bytes}\";\n")
