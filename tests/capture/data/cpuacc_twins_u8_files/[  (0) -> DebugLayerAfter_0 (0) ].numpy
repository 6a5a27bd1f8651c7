{ "layerGuid": 2467, "layerName": "[  (0) -> DebugLayerAfter_0 (0) ]", "outputSlot": 0, "shape": [1, 5], "min": 57, "max": 230, "data": [[57, 147, 95, 230, 65]] }
