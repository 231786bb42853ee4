#include "entry.hpp"

int main(int argc, char** argv) { return bagjit_peers_main(argc, argv, nullptr); }
