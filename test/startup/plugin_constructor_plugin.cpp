extern "C" void in_plugin_constructor();

[[gnu::constructor]] static void start() { in_plugin_constructor(); }
